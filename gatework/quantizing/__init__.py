"""`gw.quantize`, and the methods that choose codes and scales from calibration text."""
