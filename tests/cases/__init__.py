"""Envs, policies and files as people really write them. These tests use only public names."""
