"""Works out what a whole step needs, from the live objects of one that failed."""
