"""What fewsight is compared with: alternative servers, and the upper bounds of the hardware."""
