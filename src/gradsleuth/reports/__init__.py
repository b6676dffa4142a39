"""Turn a record into a report: text, HTML, JSON, SARIF or annotations. A report reads nothing but the record."""
