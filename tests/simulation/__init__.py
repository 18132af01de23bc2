"""The real lease protocol under faults, on a simulated clock. A seed decides everything."""
