"""Chooses a network and a recipe within a time limit. Everything that it trains is an ordinary run.

`search.py` has the steps in order, and docs/auto.md describes them for users.
"""
