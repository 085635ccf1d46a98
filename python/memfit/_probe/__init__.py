"""The probe: what memfit runs inside the user's job.

It is loaded by path into any Python from 3.9 on, so it uses relative imports, the standard
library and the job's own torch, and nothing else.
"""
