"""The door: arrays, frames and datasets become checked, scaled, numbered rows."""
