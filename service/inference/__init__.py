"""The one inference path, and the state that every transport shares."""
