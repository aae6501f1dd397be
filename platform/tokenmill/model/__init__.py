"""The one decoder, and the table of model families it can stand for."""
