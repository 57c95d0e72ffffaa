"""This package turns results into records, receipts, pages, tables and sentences, and checks signed ones."""
