"""`kvconn bench`. Every figure is beside its limit or its peer, from the same run."""
