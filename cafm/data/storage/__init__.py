"""Files on servers and in object stores. No shell or other program is involved."""
