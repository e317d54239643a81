"""Totals and overviews, for the stats routes and the dashboard."""
