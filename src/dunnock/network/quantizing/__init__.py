"""Post-training int8 quantisation: rewrites a float network in QDQ form."""
