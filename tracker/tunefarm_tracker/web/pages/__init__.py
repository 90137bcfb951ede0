"""Each module gathers what one section of the web pages shows, and fills its templates."""
