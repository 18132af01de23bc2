"""Adapters. Each imports its engine; nothing else in kvconn does."""
