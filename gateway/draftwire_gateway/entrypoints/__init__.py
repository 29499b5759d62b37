"""The gRPC and HTTP APIs: wire formats in and out, and nothing else."""
