"""The passes that turn a quantised (QDQ) graph into integer arithmetic."""
