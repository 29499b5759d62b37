"""The replicas: discovery, routing and failover."""
