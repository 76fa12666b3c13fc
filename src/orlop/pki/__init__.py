"""Certificates, tokens and the key that seals secrets."""
