"""What an auditor is handed: the signed record, its check, and the report."""
