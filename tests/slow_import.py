"""Keeps a postprocess worker in its loading stage."""

import time

time.sleep(60)
