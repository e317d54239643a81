"""A run with no network: a stand-in for the service that keeps all in the spool, and the sending of that."""
