"""From a config file (`loading`), through validation (`parsing`), to typed settings (`schema`)."""
