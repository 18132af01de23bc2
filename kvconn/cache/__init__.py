"""What a cache is, and what copying between two of them takes. Nothing here moves a byte."""
