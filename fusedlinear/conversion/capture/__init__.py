"""The two ways to learn what a method computes: read a stock Sequential, or let Dynamo trace it."""
