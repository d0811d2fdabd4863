"""The lock, its pins, the plan and the manifest."""
