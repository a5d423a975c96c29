"""Trainable spiking layers."""
