"""Workspaces for LMDeploy's TurboMind engine."""
