"""`explain`: where a reply's attention went, and what each part of the prompt did to it."""
