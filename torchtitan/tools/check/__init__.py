"""Tests the machines of a job before it starts. Every rank runs every check, and all reach the same findings."""
