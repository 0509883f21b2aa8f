"""What is done to a model: filling, quantizing, sharding, replacing, capturing and exporting."""
