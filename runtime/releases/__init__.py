"""Candidates, the router that tries one on live requests, and how two versions differ."""
