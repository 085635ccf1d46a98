"""Starts the commands in its argument at once, lets them allocate in turn, and prints how each fared."""

import json
import subprocess
import sys

pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
tenants = [subprocess.Popen(command, **pipes) for command in json.loads(sys.argv[1])]
results = []
for tenant in tenants:
    print(file=tenant.stdin, flush=True)
    results.append(json.loads(tenant.stdout.readline()))
for tenant, result in zip(tenants, results):
    tenant.stdin.close()
    result["code"] = tenant.wait()
print(json.dumps(results))
