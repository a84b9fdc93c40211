"""The RLJob resource: its spec, status, plan and life cycle. Needs neither torch nor a cluster."""
