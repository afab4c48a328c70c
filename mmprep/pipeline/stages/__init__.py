"""Each stage of a build is one module: read, probe, plan, decode, tokenize, bucket and pack, in that order."""
