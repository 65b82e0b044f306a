"""The torch modules and operators."""
