"""`kvconn doctor`: what will work on this host and on the way to a peer, and each fix."""
