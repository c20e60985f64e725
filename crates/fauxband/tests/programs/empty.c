/* For tests about how a program is linked, not about what it does. */
int main(void)
{
	return 0;
}
