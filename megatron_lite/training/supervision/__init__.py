"""Watches a run from outside its steps: dead or stalled ranks, requests to stop, and ranks that disagree."""
