"""Objectives that the engine minimises, and their construction from data as people hold it."""
