"""All of the SQL. Nothing here touches the store."""
