"""What a run did: as a summary, as JSON and as a page."""
