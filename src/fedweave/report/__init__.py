"""The report: from tables of results to one page. It knows nothing of how they were made."""
