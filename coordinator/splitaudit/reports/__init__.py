"""Results as people get them: records, receipts, their check, pages, tables and sentences."""
