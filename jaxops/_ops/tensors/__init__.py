"""Operations that fill, join or rearrange arrays."""
