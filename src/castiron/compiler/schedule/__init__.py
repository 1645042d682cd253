"""Decides what is stored, what each kernel computes, and when it runs. It knows no target."""
