"""Where chunks live: one small interface, and two stores."""
