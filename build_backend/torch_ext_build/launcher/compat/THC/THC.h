// For the many old sources that include this header and use nothing of it.
