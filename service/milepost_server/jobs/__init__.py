"""Work that no request asks for: collection, scrubbing and copying."""
