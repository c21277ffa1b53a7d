"""`sightserve extract`: a pile of documents to a table, through a server. `command` is the way in."""
