"""What reads and writes files for every other part."""
