"""What `memfit-follow` needs of the job's objects: keys of its calls, and stand-ins for skipped ones."""
