"""Finds what a mixer or a feed-forward costs by running its module on the meta device, which allocates nothing."""
