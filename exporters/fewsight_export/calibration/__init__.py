"""Train the calibrator on simulated streams."""
