"""The run folder: the results that it stores, what they were made from, and how a new policy replaces an old one."""
